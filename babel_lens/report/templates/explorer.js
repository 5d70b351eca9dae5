// The list of channels and their cards. The address holds the filters, the open cards and the latest
// card's id, so that Back, Reload and a shared link all give the same list.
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
    label: (a, b) => !a.meaning - !b.meaning || a.caption.localeCompare(b.caption),
  };
  const [form, list, count, more] = ["filters", "channels", "count", "more"].map((id) => document.getElementById(id));
  const byId = new Map(data.channels.map((channel) => [channel.id, channel]));
  const search = searcher(data), MARKS = new RegExp(`^[${data.ranking.marks}]+|[${data.ranking.marks}]+$`, "gu");
  let showsAll = false, marks = null, opened = new Set(), resting;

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

  const passage = ([before, token, after]) => [before, element("mark", "", token), after];

  function row(channel) {
    const triggers = ["on", "after", "near"].sort((a, b) => channel.shares[b] - channel.shares[a]);
    const matching = Object.keys(LISTS).find((name) => channel.lists[name].some((id) => marks?.ids.has(id)));
    const name = matching ?? triggers[0], match = marks?.scores.get(channel);
    // Tokens that failed their test would mislead, so such a channel shows an example.
    const glimpse = channel.verdict === "named"
      ? element("span", "tokens", element("small", "", `${LISTS[name]} `), ...chips(channel.lists[name]))
      : element("small", "", ...channel.examples.slice(0, 1).flatMap(passage));
    const made = element("details", match < data.ranking.good ? "weak" : "", element("summary", "",
      element("span", "id", channel.id),
      element("span", "what", element("span", "label", ...marked(channel.caption)), glimpse),
      element("span", "figures", element("span", `verdict ${channel.verdict.replace(" ", "-")}`, channel.verdict),
        element("small", "", `score ${channel.score.toFixed(2)}` + (match ? `, match ${match.toFixed(2)}` : "")))));
    made.id = channel.id;
    made.open = opened.has(channel.id);
    if (made.open) made.append(card(channel));
    made.firstChild.addEventListener("click", () => {
      if (!made.querySelector(".card")) made.append(card(channel));
      opened[made.open ? "delete" : "add"](channel.id); // it is about to toggle
      record([...opened].at(-1));
    });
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
    const [low, high] = channel.null;
    const lists = Object.entries(LISTS).flatMap(([name, meaning]) => [
      element("dt", "", meaning, element("small", "", `${Math.round(100 * channel.shares[name])}% of variance`)),
      element("dd", "tokens", ...chips(channel.lists[name]))]);
    const examples = channel.examples.map((example) =>
      element("li", "", ...passage(example), " ", element("small", "whole", `${example[3].toFixed(1)} sigmas`)));
    const link = Object.assign(element("a", "", `Link to ${channel.id}`), { href: `#${channel.id}` });
    return element("div", "card",
      element("dl", "", ...lists),
      element("p", "", `These tokens predict it on unseen text with a score of ${channel.score.toFixed(2)} (the line). ` +
        `Nine in ten random directions score from ${low.toFixed(2)} to ${high.toFixed(2)} (the band). ` +
        `Its q is ${channel.q.toFixed(4)}, so its verdict is “${channel.verdict}”.`),
      scale(channel, low, high),
      ...(examples.length ? [element("p", "", "Where it is highest, in a sample of model-written text:"), element("ul", "passages", ...examples)]
        : [element("p", "", "For examples, run ",
          element("code", "", `lens.${channel.id.includes("t") ? "tasks" : "lexicon"}["${channel.id}"].examples()`), ".")]),
      element("p", "", link, element("small", "", channel.meaning && ` · The label's source: ${channel.source}`)));
  }

  function render() {
    const { q, boundary, verdict, order } = Object.fromEntries(new FormData(form));
    const typed = q.normalize().split(/\s+/).filter(Boolean).map((word) => word.replace(MARKS, "") || word);
    const isPlace = (word) => /^b\d+(\.[tc]?\d*)?$/i.test(word);
    const places = typed.filter(isPlace).map((word) => word.toLowerCase().replace(/\.[tc]?$/, ""));
    const words = typed.filter((word) => !isPlace(word));
    marks = words.length ? search(words) : null;
    // An exact id is shown whatever the filters say.
    const found = data.channels.filter((c) => places.includes(c.id) || (
      (!places.length || places.includes(`b${c.boundary}`)) && (!marks || marks.scores.has(c)) &&
      ["", String(c.boundary)].includes(boundary) && ["", c.verdict].includes(verdict)));
    found.sort((a, b) => (ORDERS[order] ?? ORDERS.best)(a, b, marks?.scores));
    list.replaceChildren(...found.filter((c, n) => showsAll || n < FIRST || opened.has(c.id)).map(row));
    more.hidden = list.children.length === found.length;
    more.textContent = `Show all ${found.length.toLocaleString("en")}`;
    count.textContent = `${found.length.toLocaleString("en")} of ${byId.size.toLocaleString("en")} channels` +
      (more.hidden ? "." : `; the first ${FIRST} are shown.`);
    const unnamed = places.find((place) => place.includes("c"));
    if (unnamed) count.append(` ${unnamed} has no card: an id with a c is from a boundary that has not been named.`);
    if (!marks) return;
    const good = found.filter((channel) => marks.scores.get(channel) >= data.ranking.good).length;
    if (marks.scores.size) {
      count.append(` Good matches: ${good}.`);
    } else {
      count.append(` No channel fits “${words.join(" ")}”. To steer by it or detect it, use `,
        element("code", "", `bl.concept(lens, ${JSON.stringify(words.join(" "))})`), ".");
    }
  }

  function record(id = "lexicon") {
    const state = [...new FormData(form), ["all", showsAll ? "yes" : ""], ["open", [...opened].join(" ")]];
    history.replaceState(history.state, "", `?${new URLSearchParams(state.filter(([, value]) => value))}#${id}`);
  }

  // The reader's place is no part of a link, so it is kept in the history's entry.
  function keepPlace() {
    const picked = [...document.querySelectorAll("[aria-expanded=true]")].map((one) => one.getAttribute("aria-controls"));
    history.replaceState({ top: scrollY, picked }, "");
  }

  function restore() {
    const state = new URLSearchParams(location.search), id = location.hash.slice(1), place = history.state;
    for (const field of form.elements) field.value = state.get(field.name) ?? "";
    showsAll = state.has("all");
    opened = new Set([...(state.get("open") ?? "").split(" "), id].filter((one) => byId.has(one)));
    render();
    if (byId.has(id) && !document.getElementById(id)) { // the filters hide it
      form.reset();
      form.elements.q.value = id;
      render();
    }
    for (const panel of place?.picked ?? []) pick(document.querySelector(`[aria-controls="${panel}"]`));
    if (place) return scrollTo(0, place.top);
    document.getElementById(id)?.scrollIntoView();
    if (byId.has(id)) document.getElementById(id).firstChild.focus({ preventScroll: true });
  }

  function change(all) {
    showsAll = all;
    if (!all) opened.clear();
    render();
    record();
  }

  history.scrollRestoration = "manual";
  form.addEventListener("input", () => change(false));
  form.addEventListener("submit", (event) => event.preventDefault());
  more.addEventListener("click", () => change(true));
  addEventListener("click", keepPlace);
  addEventListener("scroll", () => {
    clearTimeout(resting);
    resting = setTimeout(keepPlace, 300); // browsers limit how often the history may be written
  });
  addEventListener("popstate", restore);
  addEventListener("DOMContentLoaded", restore);
}
