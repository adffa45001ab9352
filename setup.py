"""Maps the top-level `migrations/` and `dashboards/` into the package. Metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup

PACKAGE = "mlflow_gradhealth"
data_folders = {
    f"{PACKAGE}.{'.'.join(folder.parts)}": folder.as_posix()
    for top in (Path("migrations"), Path("dashboards"))
    for folder in (top, *top.rglob("*"))
    if folder.is_dir() and "__pycache__" not in folder.parts
}

setup(
    packages=[*find_packages(include=[PACKAGE, f"{PACKAGE}.*"]), *data_folders],
    package_dir=data_folders,
    package_data={PACKAGE: ["py.typed"], **{name: ["*.*"] for name in data_folders}},
    include_package_data=False,
)
