// The list of channels and their cards. The address holds the filters, and the open card's id.
function explore(data) {
  const FIRST = 25;
  const LISTS = {
    on: "high on", after: "high just after", near: "high soon after",
    promotes: "promotes", suppresses: "suppresses",
  };
  const ORDERS = {
    best: (a, b, scores) => (scores ? scores.get(b) - scores.get(a) : 0) || b.score - a.score,
    score: (a, b) => b.score - a.score,
    channel: () => 0,
    label: (a, b) => a.label.localeCompare(b.label),
  };
  const [form, list, count, more] = ["filters", "channels", "count", "more"].map((id) => document.getElementById(id));
  const byId = new Map(data.channels.map((channel) => [channel.id, channel]));
  const search = searcher(data);
  let showsAll = false, marks = null;

  // Labels and tokens are only ever appended as text.
  function element(tag, className, ...children) {
    const made = Object.assign(document.createElement(tag), { className });
    made.append(...children);
    return made;
  }

  const chips = (ids) => ids.map((id) =>
    element(marks?.ids.has(id) ? "mark" : "span", "token", data.tokens[id].replaceAll(" ", "·")));
  const marked = (text) => (marks ? text.split(marks.text) : [text]).map((part, n) =>
    (n % 2 ? element("mark", "", part) : part));

  function row(channel) {
    const triggers = ["on", "after", "near"].sort((a, b) => channel.shares[b] - channel.shares[a]);
    const matching = Object.keys(LISTS).find((name) => channel.lists[name].some((id) => marks?.ids.has(id)));
    const name = matching ?? triggers[0], match = marks?.scores.get(channel);
    const made = element("details", match < data.ranking.good ? "weak" : "", element("summary", "",
      element("span", "id", channel.id),
      element("span", "what", element("span", "label", ...marked(channel.label)),
        element("span", "tokens", element("small", "", `${LISTS[name]} `), ...chips(channel.lists[name]))),
      element("span", "figures", element("span", `verdict ${channel.verdict.replace(" ", "-")}`, channel.verdict),
        element("small", "", `score ${channel.score.toFixed(2)}` + (match ? `, match ${match.toFixed(2)}` : "")))));
    made.id = channel.id;
    made.addEventListener("toggle", () => made.append(card(channel)), { once: true });
    return made;
  }

  // The random directions' scores, from their 5th to their 95th percentile, and the channel's own.
  function scale(channel, low, high) {
    const [band, own] = [element("span", "band"), element("span", "own")];
    const percent = (score) => `${100 * Math.max(0, score)}%`;
    Object.assign(band.style, { left: percent(low), right: percent(1 - high) });
    own.style.left = percent(channel.score);
    return element("div", "scale", "0", element("span", "track", band, own), "1");
  }

  function card(channel) {
    const [low, high] = [5, 95].map((percentile) => data.nulls[channel.boundary][percentile]);
    const lists = Object.entries(LISTS).flatMap(([name, meaning]) => [
      element("dt", "", meaning, element("small", "", `${Math.round(100 * channel.shares[name])}% of variance`)),
      element("dd", "tokens", ...chips(channel.lists[name]))]);
    const examples = channel.examples.map(([before, token, after, sigmas]) =>
      element("li", "", before, element("b", "", token), after, " ", element("small", "", `${sigmas.toFixed(1)} sigmas`)));
    const link = Object.assign(element("a", "", `Link to ${channel.id}`), { href: `#${channel.id}` });
    return element("div", "card",
      element("dl", "", ...lists),
      element("p", "", `These tokens predict it on unseen text with a score of ${channel.score.toFixed(2)} (the line). ` +
        `Nine in ten random directions score from ${low.toFixed(2)} to ${high.toFixed(2)} (the band). ` +
        `Its q is ${channel.q.toFixed(4)}, so its verdict is “${channel.verdict}”.`),
      scale(channel, low, high),
      ...(examples.length ? [element("p", "", "Where it is highest, in text that the model wrote:"), element("ul", "", ...examples)]
        : [element("p", "", "It has no stored examples. Find some with ",
          element("code", "", `lens.lexicon["${channel.id}"].examples(lens, texts)`), ".")]),
      element("p", "", link, element("small", "", ` · The label's source: ${channel.source}`)));
  }

  function render() {
    const { q, boundary, verdict, order } = Object.fromEntries(new FormData(form));
    const typed = q.normalize().split(/\s+/).filter(Boolean);
    const isPlace = (word) => /^b\d+(\.\d*)?$/i.test(word);
    const places = typed.filter(isPlace).map((word) => word.toLowerCase().replace(/\.$/, ""));
    const words = typed.filter((word) => !isPlace(word));
    marks = words.length ? search(words) : null;
    // An exact id is shown whatever the filters say.
    const found = data.channels.filter((c) => places.includes(c.id) || (
      (!places.length || places.includes(`b${c.boundary}`)) && (!marks || marks.scores.has(c)) &&
      ["", String(c.boundary)].includes(boundary) && ["", c.verdict].includes(verdict)));
    found.sort((a, b) => (ORDERS[order] ?? ORDERS.best)(a, b, marks?.scores));
    list.replaceChildren(...(showsAll ? found : found.slice(0, FIRST)).map(row));
    more.hidden = list.children.length === found.length;
    more.textContent = `Show all ${found.length.toLocaleString("en")}`;
    count.textContent = `${found.length.toLocaleString("en")} of ${byId.size.toLocaleString("en")} channels` +
      (more.hidden ? "." : `; the first ${FIRST} are shown.`);
    if (!marks) return;
    const good = found.filter((channel) => marks.scores.get(channel) >= data.ranking.good).length;
    if (good) {
      count.append(` Good matches: ${good}.`);
    } else {
      count.append(" None matches well. To steer by it or detect it, use ",
        element("code", "", `bl.concept(lens, ${JSON.stringify(words.join(" "))})`), ".");
    }
  }

  function change(all) {
    showsAll = all;
    render();
    const state = [...new FormData(form), ["all", all ? "yes" : ""]].filter(([, value]) => value);
    history.replaceState(null, "", `?${new URLSearchParams(state)}#lexicon`);
  }

  // The address is the only record, so Back, Reload and a shared link all give the same list.
  function restore() {
    const state = new URLSearchParams(location.search), id = location.hash.slice(1);
    for (const field of form.elements) field.value = state.get(field.name) ?? "";
    showsAll = state.has("all");
    render();
    if (!byId.has(id)) return;
    if (!document.getElementById(id)) {
      form.elements.q.value = id;
      render();
    }
    Object.assign(document.getElementById(id), { open: true }).scrollIntoView();
  }

  form.addEventListener("input", () => change(false));
  form.addEventListener("submit", (event) => event.preventDefault());
  more.addEventListener("click", () => change(true));
  addEventListener("popstate", restore);
  restore();
}
