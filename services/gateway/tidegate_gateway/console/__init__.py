"""The console: pages rendered here, whose buttons call the admin API."""
