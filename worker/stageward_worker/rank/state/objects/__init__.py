"""Finds the state that Python objects hold, notices what changes in it, and saves and restores it.

Models keep state where `state_dict` does not look: in a counter, a list, a plain tensor, a generator, a closure.
*Outside state* is what lies in no layer: the workload object's attributes and the globals of the user's modules.

    To undo within a process    The functions called `save_...` return a `Saved`. That lists
                                what has changed since, each a `Change` to undo or redo, and knows its `Reach`.
                                `SavedHooks` has what those do not see.
    To restore in another       `track_layer` returns a `Tracker`, and an optimizer has its `OptimizerState`. Both pack
                                what has changed since the objects were built, and so does a `SchedulerState`.
    To undo all the rest        `UntrackedState` covers, for one step, the outside state that no tracker follows.
    To save what comes late     `LateState` has the outside state that first changes in training, and `as_letter`
                                passes such a change on to another rank.
    To try out on another rank  `Pickles` writes any change, whatever its size and its type.
    To keep from being read     `StaleState` has stand-ins for the outside state that only other stages change.

Import only from here. The modules within are private, and an import rule holds to that.
"""

from stageward_worker.rank.state.objects.arrays import ARRAYS, are_equal, copy_on_host
from stageward_worker.rank.state.objects.changes import Change, Location
from stageward_worker.rank.state.objects.contents import ABSENT, ATOMS, WHOLE, contents_of, is_same, put
from stageward_worker.rank.state.objects.hooks import AddedHooks, SavedHooks
from stageward_worker.rank.state.objects.late import LateState
from stageward_worker.rank.state.objects.layers import (
    name_in_layer,
    save_layer,
    save_model,
    save_shared_with_model,
    track_layer,
)
from stageward_worker.rank.state.objects.letters import as_letter, from_letter
from stageward_worker.rank.state.objects.optimizers import OptimizerState, ParameterState, Unportable, save_optimizer
from stageward_worker.rank.state.objects.outside import (
    Outside,
    may_read,
    outside_objects,
    possible_readers,
    restoring_outside_state,
    save_outside_state,
)
from stageward_worker.rank.state.objects.packing import Packed, UnknownObject
from stageward_worker.rank.state.objects.paths import Path, is_within, outermost, readable
from stageward_worker.rank.state.objects.pickles import Pickles
from stageward_worker.rank.state.objects.saved import Reach, Saved
from stageward_worker.rank.state.objects.schedulers import SchedulerState
from stageward_worker.rank.state.objects.stale_state import StaleState, Written, current_values, keys_changed_by
from stageward_worker.rank.state.objects.stale_values import StaleValue, own_value, refuse_stand_ins
from stageward_worker.rank.state.objects.trackers import Tracker
from stageward_worker.rank.state.objects.untracked import UntrackedState, is_of_hook
from stageward_worker.rank.state.objects.user_code import is_user_module, is_users_type_check

__all__ = [
    "ABSENT",
    "ARRAYS",
    "ATOMS",
    "WHOLE",
    "AddedHooks",
    "Change",
    "LateState",
    "Location",
    "OptimizerState",
    "Outside",
    "Packed",
    "ParameterState",
    "Path",
    "Pickles",
    "Reach",
    "Saved",
    "SavedHooks",
    "SchedulerState",
    "StaleState",
    "StaleValue",
    "Tracker",
    "UnknownObject",
    "Unportable",
    "UntrackedState",
    "Written",
    "are_equal",
    "as_letter",
    "contents_of",
    "copy_on_host",
    "current_values",
    "from_letter",
    "is_of_hook",
    "is_same",
    "is_user_module",
    "is_users_type_check",
    "is_within",
    "keys_changed_by",
    "may_read",
    "name_in_layer",
    "outermost",
    "outside_objects",
    "own_value",
    "possible_readers",
    "put",
    "readable",
    "refuse_stand_ins",
    "restoring_outside_state",
    "save_layer",
    "save_model",
    "save_optimizer",
    "save_outside_state",
    "save_shared_with_model",
    "track_layer",
]
