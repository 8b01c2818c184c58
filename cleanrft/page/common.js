// What the other scripts share. All that comes from a run is text: it enters the page as text nodes, never as HTML.
"use strict";

const $ = (id) => document.getElementById(id);
const { runs, metrics, notes, phrase, hasAllSteps, sampledKinds } = JSON.parse($("summary").textContent);

// `element("p.quiet", "text", child)`. Children that are false or undefined are left out.
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);
const unique = (values) => [...new Set(values)];
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const nearest = (values, to) => values.reduce((best, one) => (Math.abs(one - to) < Math.abs(best - to) ? one : best));
const hasModifier = (event) => event.ctrlKey || event.metaKey || event.altKey; // such keys are the browser's

function rounded(value) {
  if (!Number.isFinite(value)) return "–";
  if (Math.abs(value) >= 1000) return Math.round(value).toLocaleString("en");
  const short = Number(value.toPrecision(3));
  return short !== 0 && Math.abs(short) < 0.001 ? short.toExponential() : String(short);
}

// Scrolls `box` and nothing else, unlike `scrollIntoView`, which would move the controls from under the reader's hand.
function reveal(box, node) {
  const [outer, inner] = [box.getBoundingClientRect(), node.getBoundingClientRect()];
  box.scrollTop += Math.min(inner.top - outer.top, 0) + Math.max(inner.bottom - outer.bottom, 0);
}
