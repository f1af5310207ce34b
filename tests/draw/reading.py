"""Read a drawing as its viewer would."""

from fusedlab.draw.drawing import Text


def texts(drawing):
    """Where each text stands."""
    return {shape.text: shape for shape in drawing.shapes if isinstance(shape, Text)}
