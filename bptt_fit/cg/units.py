"""The units that are not made of nm, ps, kJ/mol and g/mol."""

from scipy import constants

from bptt_fit.errors import InputError

BAR = constants.bar * constants.nano**3 * constants.N_A / constants.kilo
"""In kJ/mol/nm³."""
KG_PER_M3 = constants.kilo * constants.nano**3 * constants.N_A
"""In g/mol/nm³."""
KELVIN = constants.R / constants.kilo
"""In kJ/mol."""

_OF_FILES = {
    "gromacs": (1.0, 1.0),
    "real": (0.1, constants.calorie),
    "metal": (0.1, constants.eV * constants.N_A / constants.kilo),
}


def of_files(name: str) -> tuple[float, float]:
    """The units of length and of energy that GROMACS or LAMMPS means by this name."""
    if name not in _OF_FILES:
        raise InputError(f"units must be one of {list(_OF_FILES)}; got {name!r}.")
    return _OF_FILES[name]
