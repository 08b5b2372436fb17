"""Makes a deprecated call in ffkit an error in every process that a test starts, including workers.

`PYTHONWARNINGS` cannot do that, because it matches single modules and not packages.
"""

import gc
import warnings

DEPRECATIONS = (DeprecationWarning, PendingDeprecationWarning, FutureWarning)
PROJECT_MODULES = r"(ffkit|sfdt_model)(\..*)?"

for category in DEPRECATIONS:
    warnings.filterwarnings("error", category=category, module=PROJECT_MODULES)

gc.set_threshold(50_000)  # importing torch would trigger hundreds of collections
