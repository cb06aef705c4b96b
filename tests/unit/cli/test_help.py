"""Test that the command line and the Python API document every parameter."""

import inspect
import re

import pytest
from typer.main import get_command

import bayesctr
from bayesctr.cli.main import app

COMMANDS = get_command(app).commands
PUBLIC_FUNCTIONS = [
    bayesctr.train,
    bayesctr.load,
    *(
        function
        for public_class in (bayesctr.Model, bayesctr.Client, bayesctr.AsyncClient)
        for name, function in inspect.getmembers(public_class, inspect.isfunction)
        if name == "__init__" or not name.startswith("_")
    ),
]


@pytest.mark.parametrize("command_name", COMMANDS)
def test_command_has_help_for_every_parameter(command_name):
    command = COMMANDS[command_name]
    assert command.help
    assert [parameter.name for parameter in command.params if not parameter.help] == []


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS, ids=lambda function: function.__qualname__)
def test_public_function_documents_every_parameter(function):
    # Match the indented "name: " lines of the docstring, including "**options: ".
    documented_names = set(re.findall(r"^ +\**(\w+): ", inspect.getdoc(function), re.MULTILINE))
    assert inspect.signature(function).parameters.keys() - {"self"} <= documented_names
