"""The inner learners."""
