"""From a model to its operators, and to a plan for measuring each."""
