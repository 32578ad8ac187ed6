"""How small a trained recurrence's state can be: by cutting it down, or by fitting a smaller one."""
