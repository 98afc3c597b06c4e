"""Where rows come from, and how they are dealt out to simulated clinics."""
