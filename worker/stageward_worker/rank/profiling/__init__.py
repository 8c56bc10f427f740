"""Measures what the planner needs to know: the time and the memory of each layer, and the speed of the link.

    model_probe   measures the layers in turn, and adds their costs up with those of the link
    layer_probe   runs one layer as a stage of its own
    op_times      works out from those runs what a layer's ops take within a step
    link_probe    times transfers and sums between two ranks
    timing        times calls on a machine whose speed is not steady, for the host and for its GPU apart
    meter         counts the bytes of the tensors that some code makes

It refuses nothing: the checks are in `rehearsal`. It runs layers through the same code as training does, so it may
import the packages that a step needs.
"""
