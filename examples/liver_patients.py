"""Write made-up patients with liver disease, on which to try the manual's guides.

The files are example.csv, north.csv, south.csv and east.csv, in the current folder. The patients
come from three clusters, and each hospital sees its own mix of them.
"""

from pathlib import Path

import numpy as np
import pandas as pd

# The number of patients, and the shares with mild, moderate and severe disease.
FILES = {
    "example": (300, [0.4, 0.3, 0.3]),
    "north": (400, [0.6, 0.3, 0.1]),
    "south": (300, [0.3, 0.3, 0.4]),
    "east": (60, [0.5, 0.3, 0.2]),
}

rng = np.random.default_rng(0)
for name, (n, shares) in FILES.items():
    severity = rng.choice(3, n, p=shares)
    patients = {
        "patient": [f"{name}-{i}" for i in range(n)],
        "age": rng.normal(np.array([40, 68, 55])[severity], 6).round(),
        "bili": rng.lognormal(np.array([2.3, 3.0, 4.6])[severity], 0.35).round(1),
        "admissions": rng.poisson(np.array([0.5, 2, 6])[severity]),
        "stage": 1 + severity + rng.integers(2, size=n),
        "sex": rng.choice(["F", "M"], n),
        "died": rng.binomial(1, np.array([0.1, 0.25, 0.6])[severity]),
    }
    pd.DataFrame(patients).to_csv(f"{name}.csv", index=False)
    print(f"{name}.csv has {n} patients.")

Path("mail").mkdir(exist_ok=True)
print("The folder mail is the mailbox.")
