"""A matplotlib figure that needs no pyplot."""

import io

from matplotlib import figure


class Figure(figure.Figure):
    """One that a notebook shows even before pyplot has drawn anything."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()
