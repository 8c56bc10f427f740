"""The programs by name. Each is a function of its rank, and raises if what it sees is wrong."""

RANKS = 4
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function
