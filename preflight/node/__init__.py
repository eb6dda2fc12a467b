"""Typed facts about this machine, from NVML and a movable root."""
