class AuditError(ValueError):
    """An AuditError says that a model, an operator or an option cannot be audited."""


class TooManyWeightsError(AuditError):
    """The attention weights of these inputs do not fit the budget of memory."""
