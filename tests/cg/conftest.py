import numpy as np
import pytest

TOPOLOGY = """; Two molecules of three beads, and two of one
[ atomtypes ]
A 15.0 0.0 A 0.3 1.0
B 14.0 0.0 A 0.3 1.0
W 18.0 0.0 A 0.3 1.0

[ moleculetype ]
TRI 1
[ atoms ]
1 A 1 TRI A1 1 0 29.0
2 B 1 TRI B 2 0 28.0
3 A 1 TRI A2 3 0 29.0
[ bonds ]
1 2 8 1 1.0
2 3 8 1 1.0

[ moleculetype ]
SOL 1
[ atoms ]
1 W 1 SOL W 1 0

[ system ]
test
[ molecules ]
TRI 2
SOL 2
"""
NAMES = [("TRI", "A1"), ("TRI", "B"), ("TRI", "A2")] * 2 + [("SOL", "W")] * 2
POSITION = np.array(
    [
        *[(2.9, 1, 1), (0.15, 1, 1), (0.35, 1.15, 1)],  # split by the box
        *[(1, 2, 2), (1, 2.25, 2), (1, 2.45, 2.15)],
        *[(2, 2, 0.5), (2, 0.5, 2)],
    ]
)


@pytest.fixture
def files(tmp_path):
    """A structure and a topology."""
    rows = [
        f"{number:5d}{residue:<5}{name:>5}{k + 1:5d}{x:8.3f}{y:8.3f}{z:8.3f}\n"
        for k, (number, (residue, name), (x, y, z)) in enumerate(
            zip((1, 1, 1, 2, 2, 2, 3, 4), NAMES, POSITION, strict=True)
        )
    ]
    (tmp_path / "conf.gro").write_text(f"test\n8\n{''.join(rows)}   3.0   3.0   3.0\n")
    (tmp_path / "topol.top").write_text(TOPOLOGY)
    return tmp_path / "conf.gro", tmp_path / "topol.top"
