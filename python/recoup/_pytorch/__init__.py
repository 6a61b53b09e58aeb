"""What recoup knows of PyTorch: its private names, operators, storages and subclasses."""

from . import names

names.require_all()  # The other modules here use these names as they are imported.
