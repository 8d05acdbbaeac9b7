"""The defines that functions.cuh reads."""

from cudacnn.kernels.ops import Dropout, Function


def function_defines(function: Function, dropout: Dropout | None) -> dict[str, int | float | str]:
    return {
        "FUNCTION": function.name,
        "FUNCTION_A": float(function.a),
        "FUNCTION_B": float(function.b),
        "DROPOUT_RATE": float(dropout.rate) if dropout else 0.0,
        "DROPOUT_SALT": dropout.salt if dropout else 0,
    }
