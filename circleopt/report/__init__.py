"""What is said about models: figures, differences and pages."""
