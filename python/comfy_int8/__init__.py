from .ops import backends, select_backend
