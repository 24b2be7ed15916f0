"""Lists the packages, which pyproject.toml cannot do when one of them lies outside the others."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["jitnn", "jitnn.*"]), "jitnn._kernels"],
    package_dir={"jitnn._kernels": "kernels"},
    include_package_data=False,
)
