"""What a project file defines, and how it is read and checked."""
