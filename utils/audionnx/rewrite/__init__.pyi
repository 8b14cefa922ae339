from .plan import rewrite as rewrite
from .result import Rewritten as Rewritten
from .sweep import apply_rules as apply_rules
