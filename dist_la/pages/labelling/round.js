// What label_page.py has written into the page. The other scripts follow this one, and all share one scope.
"use strict";

const element = (id) => document.getElementById(id);
const round = JSON.parse(element("round").textContent);
const items = round.items;
const typed = element("typed");
