"""Clinical tables split by their real centres: the pooled frame, the sites, a family and k."""

import numpy as np
import pandas as pd

from dmc_dask import Gaussian, Mixed


def by_centre(frame, centres, family, k):
    return frame, [own for _, own in frame.groupby(centres)], family, k


def ist_stroke(folder):
    table = pd.read_csv(folder / "ist_stroke/ist.csv", low_memory=False, encoding="latin-1")
    levels = ["RCONSC", "SEX", *(f"RDEF{i}" for i in range(1, 8))]
    frame = table[["AGE", "RSBP", "RDELAY", *levels]]
    return by_centre(frame, table["HOSPNUM"], Mixed(levels, "diag"), 4)


def nhanes(folder):
    table = pd.read_csv(folder / "nhanes/nhanes.csv", low_memory=False)
    columns = ["Age", "BMI", "Pulse", "BPSysAve", "BPDiaAve", "DirectChol", "TotChol", "Poverty"]
    return by_centre(table[columns], table["SDMVSTRA"], Gaussian("full"), 4)


def eicu_demo(folder):
    """Each patient's first stay, so ten rows to a hospital."""
    table = pd.read_csv(folder / "eicu_demo/eicu_demo.csv", na_values=["-1", "-1.0", "> 89"])
    table = table.drop_duplicates("uniquepid")
    plain = ["age", "temperature", "respiratoryrate", "sodium", "heartrate", "meanbp", "hematocrit"]
    frame = table[[*plain, "gender", "ethnicity"]].join(np.log(table[["creatinine", "bun"]]))
    return by_centre(frame, table["hospitalid"], Mixed(["gender", "ethnicity"]), 3)


def pbc3(folder):
    table = pd.read_csv(folder / "pbc3/pbc3.csv")
    frame = table[["age", "crea", "alb", "weight"]].join(np.log(table[["bili", "alkph", "asptr"]]))
    return by_centre(frame, table["unit"], Gaussian("full"), 2)


def opt_trial(folder):
    table = pd.read_csv(folder / "opt_trial/opt.csv", na_values=["."])
    return by_centre(table.loc[:, "Age":"BL.Calc.I"], table["Clinic"], Gaussian("full"), 3)


CENTRES = {read.__name__: read for read in (ist_stroke, nhanes, eicu_demo, pbc3, opt_trial)}


def standard_errors_off(model, frame):
    """Of the model's overall mean of each column, and its share of each level that it names."""
    off, schema, components = {}, model.schema, model.components
    for name, mean in zip(schema.numeric, model.weights @ components.means, strict=True):
        off[name] = (mean - frame[name].mean()) / frame[name].sem()
    shares = model.weights @ components.probabilities if schema.levels else []
    for (name, level), share in zip(schema.slots, shares, strict=True):
        if level is not None:
            holds = frame[name].dropna().astype(str).str.strip() == level
            off[f"{name}={level}"] = (share - holds.mean()) / holds.sem()
    return pd.Series(off).abs()
