"""From a table to a posterior, to predictions with honest uncertainty, to the cheapest decision.

The names in `__all__` and the functions of `linbayes.plot` are the public interface. They load
on first use, so importing the package is instant. `__init__.pyi` lists them.
"""

import lazy_loader

__version__ = "0.4.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("plot")
