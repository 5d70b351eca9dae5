// A figure is drawn when it comes near the window, since drawing them all would hold up the page.
addEventListener("DOMContentLoaded", () => {
  const waiting = new Set(document.querySelectorAll("[data-figure]"));
  function draw(place) {
    if (!waiting.delete(place)) return;
    Plotly.newPlot(place, { ...JSON.parse(place.dataset.figure), config: { displayModeBar: false, responsive: true } });
  }
  const watcher = new IntersectionObserver((seen) => seen.forEach((one) => one.isIntersecting && draw(one.target)), { rootMargin: "300px" });
  waiting.forEach((place) => watcher.observe(place));
  addEventListener("beforeprint", () => waiting.forEach(draw));
});
