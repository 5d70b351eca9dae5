// Shows the chosen number of nodes, and draws the edges between their boxes.
// An edge is [source's rank, target's rank, input, effect], and `size` is the circuit's own.
function drawCircuit(edges, size) {
  const WEAKEST = 0.06, ARROWS_PER_BOX = 1.5; // the former is a share of the strongest arrow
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
    const used = new Set(all(SHOWN).map((box) => box.parentNode.dataset.column));
    for (const cell of all("td")) cell.hidden = !used.has(cell.dataset.column);
    for (const line of all("[data-size]", document)) line.hidden = Number(line.dataset.size) !== count;
    draw();
  }

  // The edges' effects, summed for each input and pair of boxes. The strongest come first.
  function arrows() {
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
    return strong.slice(0, ARROWS_PER_BOX * all(SHOWN).length);
  }

  // A curve's four points. Within a column it goes round the boxes that lie between its ends.
  function route(from, to, lane) {
    const origin = graph.getBoundingClientRect();
    const place = (box) => {
      const { left, top, width, height } = box.getBoundingClientRect();
      return { x: left - origin.left + width / 2, y: top - origin.top + height / 2, w: width / 2, h: height / 2 };
    };
    const a = place(from), b = place(to), shift = 7 * lane, up = Math.sign(a.y - b.y);
    if (Math.abs(a.x - b.x) > 2) {
      const end = [b.x - b.w, b.y + shift];
      if (Math.abs(a.y - b.y) < a.h + 12) return [[a.x + a.w, a.y + shift], [a.x + a.w + 10, a.y + shift], [end[0] - 10, end[1]], end];
      return [[a.x + a.w, a.y + shift], [(a.x + a.w + end[0]) / 2, a.y + shift], [Math.min(end[0] - 24, (a.x + a.w + end[0]) / 2), end[1]], end];
    }
    const between = all(SHOWN).map(place).filter((c) => Math.abs(c.x - a.x) <= 2 && (c.y - a.y) * (c.y - b.y) < 0);
    const [start, end] = [[a.x + shift, a.y - up * a.h], [b.x + shift, b.y + up * b.h]];
    if (!between.length) return [start, start, start, end];
    const wide = a.x + Math.max(a.w, b.w, ...between.map((c) => c.w)) + 18 + 5 * between.length;
    return [[a.x + a.w, a.y + shift], [wide, a.y + shift], [wide, b.y + shift], [b.x + b.w, b.y + shift]];
  }

  function draw() {
    const found = arrows(), chosen = graph.querySelector("[aria-expanded=true]")?.closest(".box");
    svg.innerHTML = found.map(({ from, to, into, effect }) => {
      const [start, first, second, end] = route(from, to, { q: -1, k: 1 }[into] ?? 0);
      const width = 1 + 4 * Math.abs(effect / found[0].effect), head = 4 + width;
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
