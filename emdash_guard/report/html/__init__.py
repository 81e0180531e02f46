"""Self-contained HTML pages. Plots are SVG from templates, so writing one costs milliseconds."""
