"""The units that are not made of nm, ps, kJ/mol and g/mol."""

from scipy import constants

BAR = constants.bar * constants.nano**3 * constants.N_A / constants.kilo
"""In kJ/mol/nm³."""
KG_PER_M3 = constants.kilo * constants.nano**3 * constants.N_A
"""In g/mol/nm³."""
KELVIN = constants.R / constants.kilo
"""In kJ/mol."""

OF_FILES = {
    "gromacs": (1.0, 1.0),
    "real": (0.1, constants.calorie),
    "metal": (0.1, constants.eV * constants.N_A / constants.kilo),
}
"""A trajectory's units of length and of energy, by the name that its program gives them."""
