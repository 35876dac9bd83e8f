"""The benchmark (`python -m bench`) and the soak (`python -m bench.soak`). Both need Linux."""
