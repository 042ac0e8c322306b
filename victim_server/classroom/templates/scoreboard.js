// Fits the ranking into the window, and keeps it fresh. The page never reloads, because a reload
// while the server is down would leave the browser on its own error page.

const SMALLEST = 8; // font size, in pixels
const largest = () => Math.floor(innerHeight / 24);
const MOST_COLUMNS = 5;
const PAUSE = 3000, PATIENCE = 10000; // milliseconds

const main = document.querySelector("main");
let standing = main.innerHTML; // as the server sent it, in one table

function lay(columns, numbered) {
  main.innerHTML = standing;
  main.classList.toggle("numbered", numbered);
  const table = main.querySelector("table");
  const rows = [...table.tBodies[0].rows];
  table.tBodies[0].replaceChildren();
  const parts = [], each = Math.ceil(rows.length / columns);
  while (rows.length) {
    parts.push(table.cloneNode(true));
    parts.at(-1).tBodies[0].append(...rows.splice(0, each));
  }
  table.replaceWith(...parts);
}

function fitsAt(size) {
  main.style.fontSize = `${size}px`;
  return main.scrollWidth <= main.clientWidth && document.body.offsetHeight <= innerHeight;
}

function largestSize(low) {
  let high = largest();
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    if (fitsAt(middle)) low = middle; else high = middle - 1;
  }
  return low;
}

// A class too large for any layout keeps the first, and scrolls.
function fit() {
  let best = { columns: 1, numbered: false, size: SMALLEST };
  for (let columns = 1; columns <= MOST_COLUMNS; columns++) {
    for (const numbered of [false, true]) {
      // More columns, or numbers for the levels' names, must make the text clearly larger.
      const size = Math.ceil(1.1 * best.size);
      if (size > largest()) break;
      lay(columns, numbered);
      if (fitsAt(size)) best = { columns, numbered, size: largestSize(size) };
    }
  }
  lay(best.columns, best.numbered);
  fitsAt(best.size);
}

async function refresh() {
  const offline = document.getElementById("offline");
  try {
    const options = { cache: "no-store", signal: AbortSignal.timeout(PATIENCE) };
    const text = await (await fetch(location.href, options)).text();
    const page = new DOMParser().parseFromString(text, "text/html");
    const fresh = page.querySelector("main:has(.tables)").innerHTML; // an error page has none
    offline.hidden = true;
    if (fresh !== standing) {
      standing = fresh;
      fit();
    }
  } catch {
    offline.hidden = false;
  }
  setTimeout(refresh, PAUSE);
}

fit();
addEventListener("resize", fit);
setTimeout(refresh, PAUSE);
