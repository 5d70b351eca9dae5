// The ranking of lexicon/search.py, step for step. A test holds the two together.
function searcher({ channels, tokens, ranking, pieces, embedded, embeddings }) {
  const WORD = "[\\p{L}\\p{N}_]";
  const PLURAL = new RegExp(`(?<=${WORD}{3})(?:(?<!s)s|(?<=ss)es)$`, "u");
  const stem = (word) => word.trim().toLowerCase().replace(PLURAL, "") || word;
  const literal = (text) => text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  const pattern = (word) => `(?<!${WORD})${literal(stem(word))}(?:(?<=${WORD}{3})e?s)?(?!${WORD})`;
  const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
  const lists = Object.keys(ranking.weights);
  const listed = (channel) => lists.flatMap((name) => channel.lists[name]);
  const piecesOf = new Map([...pieces.map(([word, ids]) => [stem(word), ids]), ...pieces]);
  let vectors; // decoded at the first search

  function content(words) {
    const kept = words.filter((word) => !ranking.fillers.includes(word.toLowerCase()));
    return kept.length ? kept : words;
  }

  function decode() {
    const text = atob(embeddings), width = text.length / embedded.length;
    const bytes = new Int8Array(text.length).map((_, i) => text.charCodeAt(i));
    return new Map(embedded.map((id, n) => {
      const row = new Float32Array(bytes.subarray(n * width, (n + 1) * width));
      const length = Math.hypot(...row);
      return [id, row.map((value) => value / length)];
    }));
  }

  // Each token's cosine with the query. A word that the page does not know counts as 0.
  function cosines(words) {
    vectors ??= decode();
    const ids = words.flatMap((word) => piecesOf.get(word) ?? piecesOf.get(stem(word)) ?? [null]);
    const rows = ids.map((id) => vectors.get(id)).filter(Boolean), found = new Map();
    for (const [id, vector] of vectors) {
      let total = 0;
      for (const row of rows) for (let i = 0; i < row.length; i++) total += row[i] * vector[i];
      found.set(id, total / ids.length);
    }
    return found;
  }

  function likeness(channel, cosine) {
    const byList = lists.map((name) => {
      const ids = channel.lists[name], byPlace = ids.map((_, place) => 1 / (2 + place));
      const mean = sum(ids.map((id, place) => cosine.get(id) * byPlace[place])) / sum(byPlace);
      return ranking.weights[name] * mean;
    });
    return Math.min(1, Math.max(0, ...byList));
  }

  function labelMatch(channel, patterns) {
    const found = patterns.filter((one) => one.test(channel.meaning)).length;
    const length = Math.max(content(channel.meaning.split(/\s+/)).length, found, 1);
    return (found / patterns.length) ** 2 * (0.5 + (0.4 * found) / length);
  }

  // Each match's score, and what to mark: tokens by id, and text in a label. Unless one is good, there are none.
  return function search(query) {
    const words = content(query), terms = words.map(stem), cosine = cosines(words);
    const patterns = words.map((word) => new RegExp(pattern(word), "iu")), scores = new Map();
    const ids = new Set(Object.keys(tokens).map(Number).filter((id) => terms.includes(stem(tokens[id]))));
    for (const channel of channels) {
      const byLabel = labelMatch(channel, patterns), alike = likeness(channel, cosine);
      const least = ranking.unnamed, isNamed = channel.verdict === "named";
      const score = 1 - (1 - byLabel) * (1 - (isNamed ? least + (1 - least) * alike : least * alike));
      const held = listed(channel).filter((id) => ids.has(id)).map((id) => stem(tokens[id]));
      if (score >= ranking.good || byLabel || (isNamed && terms.every((term) => held.includes(term)))) scores.set(channel, score);
    }
    if (Math.max(...scores.values()) < ranking.good) scores.clear();
    return { scores, ids, text: new RegExp(`(${words.map(pattern).join("|")})`, "iu") };
  };
}
