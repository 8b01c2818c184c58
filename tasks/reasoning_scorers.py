"""Nine of `reasoning-gym`'s scorers hand the model's answer to `eval`, directly or through sympy. Here none does."""

import ast
import operator
import sys
import types
from typing import Any

import sympy

FUNCTIONS = "sin cos tan cot sec csc asin acos atan sinh cosh tanh exp log ln sqrt Abs"
CONSTANTS = {"E": sympy.E, "pi": sympy.pi}
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
MAX_POWER = 100  # of all exponents in a nest, multiplied; a larger one could take forever


def parse_formula(text: str, local_dict: dict[str, Any] | None = None) -> Any:
    """Stands in for `sympy.parse_expr`: numbers, symbols, arithmetic and the usual functions."""

    def build(node: ast.expr, power: float) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                return sympy.Number(number)
            case ast.Name(id=name):
                return (CONSTANTS | (local_dict or {})).get(name, sympy.Symbol(name))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -build(operand, power)
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return build(operand, power)
            case ast.BinOp(op=ast.Pow(), left=left, right=right):
                exponent = build(right, power)
                size = max(abs(float(exponent)), 1) if exponent.is_number else 1
                if power * size <= MAX_POWER:
                    return build(left, power * size) ** exponent
            case ast.BinOp(op=op, left=left, right=right) if type(op) in OPERATORS:
                return OPERATORS[type(op)](build(left, power), build(right, power))
            case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in FUNCTIONS.split():
                return getattr(sympy, name)(build(argument, power))
            case ast.Call(func=ast.Name(id="Integral"), args=[integrand, ast.Name() as variable], keywords=[]):
                return sympy.Integral(build(integrand, power), build(variable, power))  # some references hold one
        raise ValueError("not a formula")

    return build(ast.parse(text.strip(), mode="eval").body, power=1)


def without_eval(dataset: Any) -> Any:
    """Replace those calls in the data set's module. The ones in `arithmetic` see only the library's own text."""
    module = sys.modules[type(dataset).__module__]
    if ".arithmetic." not in module.__name__:
        module.eval = ast.literal_eval  # type: ignore[attr-defined]
    for name, value in list(vars(module).items()):
        if value is sympy.parse_expr:
            setattr(module, name, parse_formula)
        elif value is sympy:
            setattr(module, name, types.SimpleNamespace(**vars(sympy) | {"parse_expr": parse_formula}))
    return dataset
