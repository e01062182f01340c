"""The leakage audit. docs/audit.md explains the method."""

from fedsieve.server.audit.auditor import Auditor
from fedsieve.server.audit.references import References
from fedsieve.server.audit.shadow import Shadow
from fedsieve.server.audit.verdict import AuditReport

__all__ = ["AuditReport", "Auditor", "References", "Shadow"]
