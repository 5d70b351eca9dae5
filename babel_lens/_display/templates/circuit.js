// Shows the chosen number of nodes, and draws the edges between their boxes.
// An edge is [source's rank, target's rank, input, effect], and `size` is the circuit's own.
function drawCircuit(edges, size) {
  const WEAKEST = 0.03; // of the strongest arrow
  const graph = document.getElementById("graph"), svg = graph.querySelector("svg"), score = document.getElementById("score");
  const all = (selector, within = graph) => [...within.querySelectorAll(selector)];
  const buttons = new Map(all("[data-rank]").map((button) => [Number(button.dataset.rank), button]));
  const boxes = all(".box"), SHOWN = ".box:not([hidden])";
  const boxOf = (rank) => (buttons.get(rank).hidden ? null : buttons.get(rank).closest(".box"));

  function show() {
    const count = Number(document.querySelector("#sizes :checked").value);
    for (const [rank, button] of buttons) {
      button.hidden = rank >= count && !(count >= size && button.closest(".step"));
      button.classList.toggle("uncounted", rank >= count);
    }
    for (const box of boxes) box.hidden = box !== score && !box.querySelector("button:not([hidden])");
    for (const row of all("tr:not(.axis)")) row.hidden = !row.querySelector(SHOWN);
    const used = new Set(all(SHOWN).map((box) => box.closest("td").dataset.column));
    for (const cell of all("td")) cell.hidden = !used.has(cell.dataset.column);
    for (const line of all("[data-size]", document)) line.hidden = Number(line.dataset.size) !== count;
    draw();
  }

  // The edges' effects, summed for each input and pair of boxes. All would be a tangle, so a step gets
  // its strongest arrow in and out, the score its two strongest, and the chosen box a few more.
  function arrows(chosen) {
    const sums = new Map();
    const direct = [...buttons].map(([rank, button]) => [rank, null, "direct", Number(button.dataset.direct)]);
    for (const [source, target, into, effect] of [...edges, ...direct]) {
      const from = boxOf(source), to = target === null ? score : boxOf(target);
      if (!from || !to || from === to) continue;
      const key = [boxes.indexOf(from), boxes.indexOf(to), into].join();
      sums.set(key, { from, to, into, effect: effect + (sums.get(key)?.effect ?? 0) });
    }
    const sorted = [...sums.values()].sort((a, b) => Math.abs(b.effect) - Math.abs(a.effect));
    const strong = sorted.filter(({ effect }) => Math.abs(effect) > WEAKEST * Math.abs(sorted[0].effect));
    const best = (box, count) => ["from", "to"].flatMap((end) => strong.filter((one) => one[end] === box).slice(0, count));
    const kept = new Set([...all(".step").flatMap((box) => best(box, 1)), ...best(score, 2), ...best(chosen, 3)]);
    return strong.filter((one) => kept.has(one));
  }

  function outline(box) {
    const { left, top, width, height } = box.getBoundingClientRect(), origin = graph.getBoundingClientRect();
    return { x: left - origin.left + width / 2, y: top - origin.top + height / 2, w: width / 2, h: height / 2 };
  }

  // A curve's four points. It leaves and enters by the sides that keep it short and clear of the boxes.
  // The left is kept for edges between nodes.
  function route(a, b, into, outlines) {
    const sides = [[0, -1], [1, 0], [0, 1], [-1, 0]].slice(0, into === "direct" ? 3 : 4), shift = { q: -8, k: 8 }[into] ?? 0;
    const reach = Math.min(Math.hypot(a.x - b.x, a.y - b.y) / 4, 90);
    const port = (box, [dx, dy], out) => [box.x + dx * (box.w + out) + dy * dy * shift, box.y + dy * (box.h + out) + dx * dx * shift];
    const curves = [reach, 2 * reach, reach / 2, 6].flatMap((out) => sides.flatMap((from) => sides.map((to) =>
      [port(a, from, 0), port(a, from, out), port(b, to, out), port(b, to, 0)])));
    const isBlocked = ([x, y], gap) => x < 0 || x > graph.clientWidth || outlines.some((c) => Math.abs(x - c.x) < c.w + gap && Math.abs(y - c.y) < c.h + gap);
    function cost([p, q, r, s]) {
      const at = (t) => p.map((_, i) => (1 - t) ** 3 * p[i] + 3 * t * (1 - t) * ((1 - t) * q[i] + t * r[i]) + t ** 3 * s[i]);
      const points = Array.from({ length: 25 }, (_, n) => at(n / 24));
      const stepCost = (point, n) => Math.hypot(point[0] - points[n][0], point[1] - points[n][1]) * (isBlocked(point, -1) ? 12 : isBlocked(point, 8) ? 2 : 1);
      return points.slice(1).reduce((sum, point, n) => sum + stepCost(point, n), 0);
    }
    const costs = curves.map((curve, n) => cost(curve) * (n < sides.length ** 2 ? 1 : 1.25)); // the first kind looks best
    return curves[costs.indexOf(Math.min(...costs))];
  }

  function draw() {
    const chosen = graph.querySelector("[aria-expanded=true]")?.closest(".box");
    const found = arrows(chosen), outlines = all(SHOWN).map(outline);
    svg.innerHTML = found.map(({ from, to, into, effect }) => {
      const [start, first, second, end] = route(outline(from), outline(to), into, outlines);
      const width = 1 + 3 * Math.abs(effect / found[0].effect), head = 4 + width;
      const angle = (Math.atan2(end[1] - second[1], end[0] - second[0]) * 180) / Math.PI;
      return `<g class="${into} ${[from, to].includes(chosen) ? "chosen" : ""}">
        <path d="M${start} C${first} ${second} ${end}" stroke-width="${width}" stroke-dasharray="${effect < 0 ? [5, 3 + width] : 0}"/>
        <polygon points="2,0 ${-1.3 * head},${0.8 * head} ${-1.3 * head},${-0.8 * head}" transform="translate(${end}) rotate(${angle})"/></g>`;
    }).join("");
  }

  document.getElementById("sizes").addEventListener("change", show);
  addEventListener("picked", draw);
  new ResizeObserver(draw).observe(graph);
  show();
}
