"""What people and programs read: HTML, terminal, JUnit, metrics and history."""
