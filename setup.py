"""Ships the kernel sources of ``cuda/`` inside the package, clear of the ``cuda`` namespace."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["renomlike*"]), "renomlike.cuda_sources"],
    package_dir={"renomlike": "renomlike", "renomlike.cuda_sources": "cuda"},
    package_data={"renomlike": ["py.typed"], "renomlike.cuda_sources": ["*.cu", "*.cuh"]},
)
