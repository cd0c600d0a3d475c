"""Several torch optimizers as one, for `Cautious` to wrap."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from .._private import share_hooks, step_without_hooks
from .checkpoints import has_started


class Combined(Optimizer):
    """Has the groups of all its `members`, in order, and one state that they all share."""

    _waiting: Mapping[Any, dict[str, Any]] = {}

    def __init__(self, members: Sequence[Optimizer]) -> None:
        _check_disjoint(members)
        for member in members:
            if len(members) > 1 and type(member).state_dict is not Optimizer.state_dict:
                raise TypeError(
                    f"{type(member).__name__} saves its state in a way of its own, which would be "
                    "lost among other optimizers. Wrap it in a Cautious of its own."
                )
        self.members = list(members)
        # A scheduler takes an option that it finds here to be in every group.
        common = set.intersection(*(set(member.defaults) for member in members))
        self.defaults = {key: value for key, value in members[0].defaults.items() if key in common}
        state = {key: value for member in members for key, value in member.state.items()}
        # A distributed checkpoint takes any state to be the whole of it, and would load no more. So
        # what Adagrad makes when it is built waits for the first step.
        waiting = {key: state.pop(key) for key in list(state) if not has_started(state[key])}
        self.__setstate__({"state": defaultdict(dict, state), "_waiting": waiting})

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        remaining = iter(groups)
        for member in self.members:
            member.param_groups = [next(remaining) for _ in member.param_groups]

    def __getstate__(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("members", "defaults", "state", "_waiting")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch calls this at the end of loading, too."""
        state = dict(state)
        if "param_groups" in state:
            self.param_groups = state.pop("param_groups")
        super().__setstate__(state)
        for member in self.members:
            member.__setstate__({"state": self.state, "param_groups": member.param_groups})
            share_hooks(self, member)

    def __repr__(self) -> str:
        return repr(self.members)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the last optimizer."""
        self.members[-1].add_param_group(param_group)
        try:
            _check_disjoint(self.members)
        except ValueError:
            self.members[-1].param_groups.pop()
            raise

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.state.update({key: v for key, v in self._waiting.items() if not self.state.get(key)})
        self._waiting = {}
        for member in self.members:
            step_without_hooks(member)


def _check_disjoint(members: Sequence[Optimizer]) -> None:
    held = [{id(p) for group in member.param_groups for p in group["params"]} for member in members]
    if sum(map(len, held)) > len(set().union(*held)):
        raise ValueError("Two of the optimizers have the same parameter. Give it to one.")
