class AuditError(ValueError):
    """A model, an operator or an option that cannot be audited."""
