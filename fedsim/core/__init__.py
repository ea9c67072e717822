"""Write a federated computation once, and it simulates, resumes and deploys.

A `Computation` plans its `Stage`s from public facts, and then asks an `Aggregator` for noisy sums
of `Query`s. `execute` gives it that aggregator over any transport, with a ledger and a folder.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
