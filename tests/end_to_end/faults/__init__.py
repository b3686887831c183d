"""Crashes, outages, disks and clocks."""
