"use strict";

function sortByColumn(header) {
  const body = header.closest("table").tBodies[0];
  const isNumeric = header.classList.contains("numeric");
  const isDescendingByDefault = isNumeric && header.cellIndex > 0; // the first column is the rank
  const isDescending = header.ariaSort ? header.ariaSort === "ascending" : isDescendingByDefault;
  for (const cell of header.parentElement.cells) cell.ariaSort = null;
  header.ariaSort = isDescending ? "descending" : "ascending";

  const getKey = (row) => {
    const cell = row.cells[header.cellIndex];
    return isNumeric ? cell.dataset.value : cell.textContent;
  };
  const compareKeys = isNumeric ? (a, b) => a - b : new Intl.Collator(undefined, { numeric: true }).compare;
  const direction = isDescending ? -1 : 1;
  // Empty cells are last in both directions.
  const { filled = [], empty = [] } = Object.groupBy(body.rows, (row) => (getKey(row) ? "filled" : "empty"));
  filled.sort((a, b) => direction * compareKeys(getKey(a), getKey(b)));
  // So are collapsed rows, whatever their scores. The sort is stable.
  const isCollapsed = (row) => row.classList.contains("collapsed");
  body.append(...[...filled, ...empty].sort((a, b) => isCollapsed(a) - isCollapsed(b)));
}

function addFilters(leaderboard) {
  const filters = leaderboard.querySelector(".filters");
  const [searchBox, hideWorseCheckbox] = filters.querySelectorAll("input");
  const rows = [...leaderboard.querySelector(".ranking").tBodies[0].rows];
  const classRows = [...(leaderboard.querySelector(".classes")?.tBodies[0].rows ?? [])];
  const searchTexts = rows.map((row) =>
    [...row.querySelectorAll(".method, .settings")].map((cell) => cell.textContent.toLowerCase()).join(" "),
  );
  filters.hidden = rows.length < 2;
  filters.addEventListener("input", () => {
    const terms = searchBox.value.toLowerCase().split(/\s+/);
    rows.forEach((row, index) => {
      const isExcluded = hideWorseCheckbox.checked && row.dataset.standing === "worse";
      row.hidden = isExcluded || !terms.every((term) => searchTexts[index].includes(term));
      if (classRows[index]) classRows[index].hidden = row.hidden;
    });
    const visibleCount = rows.filter((row) => !row.hidden).length;
    filters.querySelector("output").value = visibleCount < rows.length ? `${visibleCount} of ${rows.length} rows` : "";
  });
}

for (const button of document.querySelectorAll(".sortable th button")) {
  button.parentElement.addEventListener("click", () => sortByColumn(button.parentElement));
}
document.querySelectorAll(".leaderboard").forEach(addFilters);
