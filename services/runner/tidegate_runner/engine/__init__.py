"""The rules by which a lane is worked. They are pure: no broker, no process and no clock."""
