"""One script for each recipe. Each runs when it is imported, inside the project's folder."""
