// Sorts, filters and pages the table of runs.
"use strict";

const table = (() => {
  const PAGE = 25;
  const words = new Intl.Collator(undefined, { numeric: true });
  let page = 0;
  let order = null; // [column, 1 or -1]; without one, the server's order: gravest first

  function compare(a, b) {
    const [column, direction] = order;
    const [x, y] = [a, b].map((row) => row.cells[column].dataset.sort ?? row.cells[column].textContent.trim());
    if (x === "" || y === "") return (x === "") - (y === ""); // blanks last, either way
    return direction * ("sort" in a.cells[column].dataset ? x - y : words.compare(x, y));
  }

  function show() {
    const runs = document.getElementById("runs");
    if (!runs) return;
    const body = runs.querySelector("tbody");
    const rows = [...body.rows];
    if (order) body.append(...rows.sort(compare));
    runs.querySelectorAll("th").forEach((head, column) => {
      if (column === order?.[0]) head.setAttribute("aria-sort", order[1] > 0 ? "ascending" : "descending");
      else head.removeAttribute("aria-sort");
    });
    const terms = runs.querySelector("#filter").value.toLowerCase().split(/\s+/);
    const status = runs.querySelector("#status").value;
    const statuses = status === "flagged" ? ["warning", "critical"] : [status];
    const kept = rows.filter((row) => {
      const text = [...row.cells].slice(0, 3).map((cell) => cell.textContent.toLowerCase()).join(" ");
      const named = terms.every((term) => text.includes(term) || term === row.dataset.id);
      return named && (!status || statuses.includes(row.dataset.status));
    });
    const last = Math.max(Math.ceil(kept.length / PAGE) - 1, 0);
    page = Math.min(page, last);
    const shown = new Set(kept.slice(page * PAGE, (page + 1) * PAGE));
    for (const row of rows) row.hidden = !shown.has(row);
    runs.querySelector(".pager span").textContent = kept.length
      ? `${page * PAGE + 1} to ${page * PAGE + shown.size} of ${kept.length} run${kept.length === 1 ? "" : "s"}`
      : "No run matches. Clear the filter, or choose another status.";
    const [previous, next] = runs.querySelectorAll(".pager button");
    const focused = document.activeElement;
    [previous.disabled, next.disabled] = [page === 0, page === last];
    previous.hidden = next.hidden = last === 0;
    if (focused?.disabled) (focused === next ? previous : next).focus();
  }

  document.addEventListener("input", ({ target }) => {
    if (!target.closest("#runs")) return;
    page = 0;
    show();
  });
  document.addEventListener("click", ({ target }) => {
    if (!target.matches("#runs button")) return;
    const column = target.closest("th")?.cellIndex;
    if (column === undefined) page += target.id === "next" ? 1 : -1;
    else [page, order] = [0, [column, order?.[0] === column ? -order[1] : 1]];
    show();
  });
  return { show };
})();
