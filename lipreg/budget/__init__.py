"""How large a Lipschitz budget should be, and how to share it out."""

from lipreg.budget.allocation import ALLOCATIONS, Allocation, allocate

__all__ = ["ALLOCATIONS", "Allocation", "allocate"]
