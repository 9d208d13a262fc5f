// Which pages answer a query. An entry is a section, or a table's row that points to one.
// Entries are scored by BM25F; a page by its best entries, and by how often it has the terms at all.
"use strict";

const FIELD_WEIGHTS = { title: 5, symptom: 4, heading: 2.5, text: 1, advice: 0.7, code: 0.3 };
const LENGTH_PENALTY = 0.6; // BM25's b
const HALF_SCORE_IN_ENTRY = 2; // BM25's k1: the weighted count that earns half of a term's score
const HALF_SCORE_IN_PAGE = 12;
const NEXT_HIT_WEIGHT = 0.3; // a page's second entry counts for this much, its third for the square
const PAIR_WEIGHT = 0.35;
const LESSON_WEIGHT = 1.25; // against the manual
const GLOSSARY_WEIGHT = 0.9; // it has every term, but a lesson that teaches one should come first
const SHORTEST_TO_GUESS = 5; // letters of an unknown word that may be a typo, or a word's start
const LONGEST_QUERY = 2000; // characters; a pasted traceback ends with what matters

const pageOf = (url) => url.split("#")[0];
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const addTo = (map, key, amount) => map.set(key, (map.get(key) ?? 0) + amount);

/** For each term, its weighted count in each entry that has it. */
function countTerms(entries) {
  const counts = new Map();
  for (const [field, weight] of Object.entries(FIELD_WEIGHTS)) {
    const having = entries.filter((entry) => entry[field]);
    const lists = having.map((entry) => pageTerms(entry[field]));
    const usual = sum(lists.map((list) => list.length)) / lists.length;
    lists.forEach((list, place) => {
      const amount = weight / (1 - LENGTH_PENALTY + (LENGTH_PENALTY * list.length) / usual);
      for (const term of list) {
        if (!counts.has(term)) counts.set(term, new Map());
        addTo(counts.get(term), having[place], amount);
      }
    });
  }
  return counts;
}

const COUNTS = countTerms(searchable.entries);
const VOCABULARY = [...knownStems.keys()];

/** The word itself; or, if the site lacks it, the commonest that it starts or nearly spells. */
function knownWord(word) {
  const entriesWith = (known) => COUNTS.get(stem(known))?.size ?? 0;
  const isKnown = FILLER.has(word) || VOCABULARY.includes(word) || entriesWith(word);
  if (isKnown || word.length < SHORTEST_TO_GUESS) return word;
  const near = VOCABULARY.filter((known) => known.startsWith(word) || isTypo(word, known));
  return near.sort((a, b) => entriesWith(b) - entriesWith(a))[0] ?? word;
}

/** Each term of a query that the site has, with its weight. */
function queryTerms(query) {
  const mended = query.slice(-LONGEST_QUERY).toLowerCase().replace(/[\w'’]+/g, knownWord);
  const { ideas, pairs } = analyse(mended);
  const weighted = [...ideas.map((idea) => [idea, 1]), ...pairs.map((pair) => [pair, PAIR_WEIGHT])];
  return new Map(weighted.filter(([term]) => COUNTS.has(term)));
}

function pageWeight(url) {
  if (url === searchable.glossary) return GLOSSARY_WEIGHT;
  return url.match(searchable.lessons) ? LESSON_WEIGHT : 1;
}

/** The pages, best first: {url, score, hits, found}. `hits` are entries, and `found` the terms. */
function searchPages(query) {
  const wanted = queryTerms(query);
  const [entryScores, pageScores] = [new Map(), new Map()];
  for (const [term, weight] of wanted) {
    const inEntries = COUNTS.get(term);
    const worth = weight * Math.log(1 + searchable.entries.length / inEntries.size);
    const inPages = new Map();
    for (const [entry, count] of inEntries) {
      addTo(entryScores, entry, (worth * count) / (count + HALF_SCORE_IN_ENTRY));
      addTo(inPages, pageOf(entry.url), count);
    }
    for (const [url, count] of inPages) {
      addTo(pageScores, url, (worth * count) / (count + HALF_SCORE_IN_PAGE));
    }
  }
  const ranked = [...entryScores.keys()].sort((a, b) => entryScores.get(b) - entryScores.get(a));
  const pages = [...pageScores].map(([url, asWhole]) => {
    const hits = ranked.filter((entry) => pageOf(entry.url) === url);
    const best = sum(hits.map((entry, place) => entryScores.get(entry) * NEXT_HIT_WEIGHT ** place));
    return { url, score: pageWeight(url) * (best + asWhole), hits, found: [...wanted.keys()] };
  });
  return pages.sort((a, b) => b.score - a.score);
}
