"""The methods: how each chooses its next step."""
