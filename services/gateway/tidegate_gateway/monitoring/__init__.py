"""What the doctor, `/metrics` and the charts know of the installation."""
