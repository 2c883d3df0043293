"""What is computed: kernel sources, their NumPy references and tile rules. Internal."""
