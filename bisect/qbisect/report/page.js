const table = document.querySelector("#layers table");
const rows = [...table.tBodies[0].rows];
const headers = [...table.tHead.rows[0].cells];

headers.forEach((header, column) => header.addEventListener("click", () => {
  const order = header.ariaSort ? { ascending: "descending", descending: "ascending" }[header.ariaSort] : header.dataset.first;
  const sign = order === "ascending" ? 1 : -1;
  const compare = "text" in header.dataset ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
  const keyed = rows.map((row) => ({ row, key: row.cells[column].dataset.key ?? row.cells[column].textContent }));
  // A layer with no value comes last in either order.
  keyed.sort((a, b) => (a.key === "") - (b.key === "") || sign * compare(a.key, b.key));
  headers.forEach((other) => { other.ariaSort = other === header ? order : null; });
  table.tBodies[0].replaceChildren(); // taking rows out one by one is slow in a long table
  table.tBodies[0].append(...keyed.map(({ row }) => row));
  table.parentElement.scrollTop = 0;
}));

// Only words are searched: "12" must find Conv_12, and not every row with 12 dB.
const words = rows.map((row) => [...row.cells].filter((_, column) => "text" in headers[column].dataset)
  .map((cell) => cell.textContent.toLowerCase()).join(" "));

document.querySelector("#filter").addEventListener("input", ({ target }) => {
  // The page itself names repeated layers with a *.
  const wanted = target.value.toLowerCase().split(/\s+/)
    .map((word) => new RegExp(word.replace(/[^\w*]/gu, (sign) => `\\u{${sign.codePointAt(0).toString(16)}}`).replace(/\*+/g, "\\S*"), "u"));
  rows.forEach((row, index) => { row.hidden = !wanted.every((word) => word.test(words[index])); });
  document.querySelector("#shown").textContent = rows.filter((row) => !row.hidden).length;
  table.parentElement.scrollTop = 0;
});

for (const image of document.images) {
  const hide = () => {
    image.hidden = true;
    document.querySelector("#no-images").hidden = false;
  };
  if (image.complete && !image.naturalWidth) hide();
  image.addEventListener("error", hide);
}

addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((each) => { each.open = true; }));

document.querySelector("#copy")?.addEventListener("click", async ({ target }) => {
  const config = document.querySelector("#config pre");
  try {
    await navigator.clipboard.writeText(config.textContent);
    target.textContent = target.dataset.done;
  } catch {
    // A page served over plain HTTP has no clipboard.
    getSelection().selectAllChildren(config);
    target.textContent = target.dataset.selected;
  }
});
